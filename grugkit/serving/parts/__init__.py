"""One module for each feature of the handler. `serves` names the fields, parameters and traits that call for it."""
