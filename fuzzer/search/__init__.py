"""The batch loop that runs in a supervised child: draw, run, judge, shrink."""
