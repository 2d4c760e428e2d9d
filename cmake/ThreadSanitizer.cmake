# Comes first in every program's libraries, so that its definitions are found before Abseil's.
add_library(mutex_annotations SHARED ${PROJECT_SOURCE_DIR}/tests/threads/mutex_annotations.cc)
target_link_libraries(mutex_annotations PRIVATE -Wl,--no-as-needed absl::synchronization ${CMAKE_DL_LIBS})
# Each method finds its own name from a return address, so none may be split or merged.
# If it were instrumented, the guards of its own statics would order threads and hide races.
target_compile_options(mutex_annotations PRIVATE -O0 -fno-sanitize=thread)
link_libraries(mutex_annotations)
