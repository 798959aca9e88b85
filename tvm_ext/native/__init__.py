"""C and C++ that TVM's runtime needs natively, and the cache that it is built into on first use."""
