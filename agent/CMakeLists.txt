# One library per folder. A folder includes only common/ and the folders before it in this list.
foreach(folder tensor kernels delta)
  add_subdirectory(${folder})
endforeach()
