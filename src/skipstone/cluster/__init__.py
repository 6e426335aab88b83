"""Virtual warehouses: workers on Ray, and the splitting of work among them."""
