"""From the columns that users hold to numbers of unit scale, for the ratio and the fit alike."""
