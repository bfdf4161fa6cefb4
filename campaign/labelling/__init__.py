"""`arborl checklist`: write checklists for recorded dialogues, and improve them in the light of known outcomes."""
