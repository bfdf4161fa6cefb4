- id: hotel-train
  task: Book a room in {city}.
  tools: tools.yaml
  variables:
    city: [Oslo, Lima, Rome, Cairo, Berlin, Madrid, London, Delhi]
  steps:
    - call: search
      params: {city: "{city}"}
      reply: A room is free.
    - call: reserve
      reply: Reserved.
    - call: pay
      reply: Paid.
