add_library(executor_cuda STATIC absent.cc)
