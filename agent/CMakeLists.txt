# One library per folder. A folder includes only common/ and the folders before it in this list.
foreach(folder device tensor plan memory kernels executor gpu delta store window transport checker sync server)
  add_subdirectory(${folder})
endforeach()
