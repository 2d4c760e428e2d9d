# Installs the agent into the Python package with every library that it needs, apart from the C and C++ run-times.

# Unlike RUNPATH, RPATH also serves the libraries' own libraries.
set_target_properties(weightsync-agent PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
target_link_options(weightsync-agent PRIVATE -Wl,--disable-new-dtags)
install(TARGETS weightsync-agent DESTINATION weightsync/bin)

install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES
    EXECUTABLES $<TARGET_FILE:weightsync-agent>
    RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+)\\.so")
  set(folder $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/weightsync/lib)
  file(MAKE_DIRECTORY ${folder}/licenses)
  foreach(library ${libraries})
    # A wheel cannot hold links.
    cmake_path(GET library FILENAME name)
    file(REAL_PATH ${library} target)
    file(COPY_FILE ${target} ${folder}/${name})

    cmake_path(GET target FILENAME file_name)
    execute_process(COMMAND dpkg-query --search "*/${file_name}" OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX MATCH "^[^:]+" package "${owner}")
    if(package AND EXISTS /usr/share/doc/${package}/copyright)
      file(COPY_FILE /usr/share/doc/${package}/copyright ${folder}/licenses/${package}.txt)
    endif()
  endforeach()
]])
