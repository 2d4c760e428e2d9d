# One library per folder. A folder includes only common/ and the folders before it in this list.
foreach(folder device tensor plan memory kernels executor gpu delta store window transport
               coordinator publish distribute audit update node server)
  add_subdirectory(${folder})
endforeach()
