"""This package draws a slide encoder's attention over one slide.

`attention` rebuilds a result's model, `tile_scores` scores the tiles with it, `background` reads
the slide's pixels, and `drawing` draws the heatmap and writes its PNG file.
"""
