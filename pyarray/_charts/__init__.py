"""Charts, as Plotly figures: a file for each kind."""
