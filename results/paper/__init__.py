"""What `labq paper` makes of tables and figures: quoted numbers, the record of what is behind each, and the folder."""
