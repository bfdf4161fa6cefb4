- name: search
  description: Find a free room in a city.
  parameters:
    properties: {city: {enum: [Oslo, Lima, Rome, Cairo, Paris, Tokyo]}}
    required: [city]
    additionalProperties: false
- name: reserve
  description: Reserve the room that was found.
  parameters:
    properties: {room: {enum: [single, double, suite]}}
    required: [room]
    additionalProperties: false
- name: pay
  description: Pay for a reservation.
  parameters:
    properties: {method: {enum: [card, cash, points]}}
    required: [method]
    additionalProperties: false
- name: cancel
  description: Cancel a reservation.
  parameters:
    properties: {reason: {enum: [illness, price]}}
    required: [reason]
    additionalProperties: false
