"""From paper.yaml to the files of a paper: `config` reads it, and `building` makes each of its entries."""
