- name: search
  description: Find a free room in a city.
  parameters:
    properties: {city: {type: string, maxLength: 8}}
    required: [city]
    additionalProperties: false
- name: reserve
  description: Reserve the room that was found.
  parameters:
    properties: {room: {type: string, maxLength: 8}}
    required: [room]
    additionalProperties: false
- name: pay
  description: Pay for a reservation.
  parameters:
    properties: {method: {type: string, maxLength: 8}}
    required: [method]
    additionalProperties: false
