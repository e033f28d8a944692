"""The oracle: from what a kernel did to a verdict. docs/oracle.md gives the reasoning."""
