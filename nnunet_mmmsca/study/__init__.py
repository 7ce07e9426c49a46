"""A head-to-head from downloaded folders to the report: which runs exist, and running them."""
