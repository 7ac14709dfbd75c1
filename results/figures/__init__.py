"""Figures for a paper. `figure.PaperFigure` is the way in, and only `drawing` imports Matplotlib."""
