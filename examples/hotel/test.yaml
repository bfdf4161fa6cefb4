- id: hotel-test
  task: I need a {room} in {city}. I will pay by {method}.
  tools: tools.yaml
  variables:
    city: [Paris, Tokyo]
    room: [single, double, suite]
    method: [card, cash, points]
  steps:
    - call: search
      params: {city: "{city}"}
      reply: A room is free.
    - call: reserve
      params: {room: "{room}"}
      reply: Reserved.
    - call: pay
      params: {method: "{method}"}
      reply: Paid.
