add_compile_options(${cold_code})

# Decides, and does no I/O.
add_library(operator_reconcile
  reconcile/events.cc reconcile/gates.cc reconcile/objects.cc reconcile/obstacles.cc reconcile/placement.cc
  reconcile/reconcile.cc reconcile/scene.cc reconcile/status.cc)
target_link_libraries(operator_reconcile PUBLIC common nlohmann_json::nlohmann_json)

add_library(operator_loop
  loop/agent_line.cc loop/controller.cc loop/elector.cc loop/fleet.cc loop/gatekeeper.cc
  loop/provisioner.cc loop/recorder.cc loop/reflector.cc loop/serve.cc loop/work_queue.cc)
target_link_libraries(operator_loop PUBLIC operator_reconcile common_server)

add_executable(weightsync-operator main.cc secrets.cc)
target_compile_options(weightsync-operator PRIVATE -O0)
target_link_libraries(weightsync-operator PRIVATE operator_loop CLI11::CLI11)
