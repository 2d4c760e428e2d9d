# Comes first in every program's libraries, so that its definitions are found before Abseil's.
add_library(abseil_annotations SHARED ${PROJECT_SOURCE_DIR}/tests/threads/abseil_annotations.cc)
target_link_libraries(abseil_annotations PRIVATE -Wl,--no-as-needed absl::status absl::synchronization ${CMAKE_DL_LIBS})
# Each method finds its own name from a return address, so none may be split or merged.
# If it were instrumented, the guards of its own statics would order threads and hide races.
target_compile_options(abseil_annotations PRIVATE -O0 -fno-sanitize=thread)
link_libraries(abseil_annotations)
# CMake may put a library that many others need after Abseil.
add_link_options("LINKER:--push-state,--no-as-needed,$<TARGET_FILE:abseil_annotations>,--pop-state")
