"""`accelerate`: other libraries' own calls, on our kernels. Such a library is called a host."""
