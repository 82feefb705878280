"""One module for each check. Each has a control, so that seeing nothing counts only where something could be seen."""
