- id: hotel-test
  task: Please get me a hotel room in {city}.
  tools: tools.yaml
  variables:
    city: [Paris, Tokyo, Vienna, Dublin, Sydney, Boston]
  steps:
    - call: search
      params: {city: "{city}"}
      reply: A room is free.
    - call: reserve
      reply: Reserved.
    - call: pay
      reply: Paid.
