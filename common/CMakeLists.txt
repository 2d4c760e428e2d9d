set(proto_dir ${CMAKE_CURRENT_SOURCE_DIR}/proto)
set(generated ${PROJECT_BINARY_DIR}/generated)
set(protos ${proto_dir}/window.proto ${proto_dir}/peer.proto ${proto_dir}/control.proto ${proto_dir}/agent.proto)
file(MAKE_DIRECTORY ${generated})

set(message_sources ${generated}/window.pb.cc ${generated}/peer.pb.cc ${generated}/control.pb.cc
                    ${generated}/agent.pb.cc)
# Unless the headers are outputs too, what includes them is rebuilt only by the build after the next.
list(TRANSFORM message_sources REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE message_headers)
add_custom_command(
  OUTPUT ${message_sources} ${message_headers} ${generated}/agent.grpc.pb.cc ${generated}/agent.grpc.pb.h
  COMMAND protobuf::protoc -I ${proto_dir} --cpp_out ${generated} ${protos}
  COMMAND protobuf::protoc -I ${proto_dir} --grpc_out ${generated}
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${proto_dir}/agent.proto
  DEPENDS ${protos})

add_library(common_proto ${message_sources})
target_include_directories(common_proto SYSTEM PUBLIC ${generated})
target_link_libraries(common_proto PUBLIC protobuf::libprotobuf)
# protoc gives the private names in each file the same spelling.
set_target_properties(common_proto PROPERTIES UNITY_BUILD OFF)

# Adds messages that only `target` and its users speak. The header is included by the file's name alone.
function(weightsync_add_proto target name)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  add_custom_command(
    OUTPUT ${generated}/${name}.pb.cc ${generated}/${name}.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} -I ${PROJECT_SOURCE_DIR}/common/proto --cpp_out ${generated}
            ${name}.proto
    DEPENDS ${name}.proto)
  target_sources(${target} PRIVATE ${generated}/${name}.pb.cc ${generated}/${name}.pb.h)
  set_source_files_properties(${generated}/${name}.pb.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "${cold_code}")
endfunction()

add_library(common_grpc certificate.cc credentials.cc loopback.cc rpc.cc
            ${generated}/agent.grpc.pb.cc)
target_link_libraries(common_grpc PUBLIC common PkgConfig::grpc PRIVATE OpenSSL::Crypto)
target_compile_options(common_grpc PRIVATE ${cold_code})

# What both servers need as processes and as pods.
add_library(common_server http_server.cc kube/api_client.cc log.cc process.cc)
target_link_libraries(common_server
  PUBLIC common_grpc nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::httplib OpenSSL::SSL spdlog::spdlog)
target_compile_options(common_server PRIVATE ${cold_code})

# The client's modules are named by their place in the package, so that they cannot collide with another
# library's in protobuf's process-wide registry.
if(SKBUILD)
  set(python_root ${generated})
  install(DIRECTORY ${python_root}/weightsync/_proto DESTINATION weightsync)
else()
  set(python_root ${PROJECT_SOURCE_DIR}/client)
endif()
set(python_modules ${python_root}/weightsync/_proto/window_pb2.py ${python_root}/weightsync/_proto/control_pb2.py)
add_custom_command(
  OUTPUT ${python_modules}
  COMMAND protobuf::protoc -Iweightsync/_proto=${proto_dir} --python_out ${python_root} --pyi_out ${python_root}
          weightsync/_proto/window.proto weightsync/_proto/control.proto
  DEPENDS ${proto_dir}/window.proto ${proto_dir}/control.proto)
add_custom_target(python_proto ALL DEPENDS ${python_modules})

add_library(common endpoint.cc interrupt.cc json.cc metrics.cc spec.cc spec_field.cc spec_rules.cc
            spec_selector.cc spec_syntax.cc status.cc text.cc thread_pool.cc timer.cc)
target_compile_definitions(common PUBLIC WEIGHTSYNC_RELEASE="${PROJECT_VERSION}")
target_compile_options(common PRIVATE ${cold_code})
target_link_libraries(common
  PUBLIC common_proto absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::statusor absl::str_format
         absl::synchronization prometheus-cpp::core Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json)
