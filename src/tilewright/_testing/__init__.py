"""How ops describe their cases, and how results are compared with float64."""
