# Links and installs the rank library. It is loaded into other people's processes, on systems as old as glibc 2.28, so
# it exports only its C interface and shares no library with them but the C and C++ run-times.
set(rank_folder ${PROJECT_BINARY_DIR}/lib)
set(rank_exports ${PROJECT_SOURCE_DIR}/agent/executor/exports.map)
set_target_properties(weightsync_rank PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${rank_folder} LINK_DEPENDS ${rank_exports})
target_link_options(weightsync_rank PRIVATE LINKER:--version-script=${rank_exports},--as-needed,--gc-sections)
if(WEIGHTSYNC_SANITIZE)
  return()
endif()
target_link_options(weightsync_rank PRIVATE LINKER:--no-undefined)
set_target_properties(weightsync_rank PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
set(rank_files ${rank_folder}/libweightsync_rank.so)

# A process holds one library of each name, and Highway's releases number their SIMD targets differently under the same
# name. So the rank library links a renamed copy. It comes first, and --as-needed then drops the original.
get_target_property(hwy_type hwy::hwy TYPE)
if(hwy_type STREQUAL SHARED_LIBRARY)
  find_program(PATCHELF patchelf REQUIRED)
  set(own_hwy ${rank_folder}/libweightsync_hwy.so)
  add_custom_command(
    OUTPUT ${own_hwy}
    COMMAND ${PATCHELF} --set-soname libweightsync_hwy.so --output ${own_hwy} $<TARGET_FILE:hwy::hwy>
    DEPENDS $<TARGET_FILE:hwy::hwy>
    VERBATIM)
  target_sources(weightsync_rank PRIVATE ${own_hwy})
  # Nothing has asked for it yet where it stands in the command.
  target_link_options(weightsync_rank PRIVATE LINKER:--push-state,--no-as-needed,${own_hwy},--pop-state)
  set_property(TARGET weightsync_rank APPEND PROPERTY LINK_DEPENDS ${own_hwy})
  list(APPEND rank_files ${own_hwy})
endif()

install(PROGRAMS ${rank_files} DESTINATION weightsync/lib)
if(serves_checkout)
  set(package_lib ${PROJECT_SOURCE_DIR}/client/weightsync/lib)
  file(MAKE_DIRECTORY ${package_lib})
  foreach(file ${rank_files})
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK ${file} ${package_lib}/${name} SYMBOLIC)
  endforeach()
endif()
