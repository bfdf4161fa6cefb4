- name: search
  description: Find a room.
  parameters: {properties: {city: {type: string, maxLength: 8}}, required: [city], additionalProperties: false}
- {name: reserve, description: Reserve it., parameters: {additionalProperties: false}}
- {name: pay, description: Pay for it., parameters: {additionalProperties: false}}
- {name: cancel, description: Cancel it., parameters: {additionalProperties: false}}
