"""Random draws that depend on the row alone: our own, and those of the generators that users' code uses."""
