"""What an auditor must read. README.md, in this folder, gives the argument."""
