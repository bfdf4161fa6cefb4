- id: hotel-train
  task: Book a {room} in {city}, and pay by {method}.
  tools: tools.yaml
  variables:
    city: [Oslo, Lima, Rome, Cairo]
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
