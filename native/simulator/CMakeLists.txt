# The simulated driver, and stand-ins for the libraries around it. Tests put this folder on LD_LIBRARY_PATH.

# Each is compiled as one lightly optimised unit, since every build and every sanitizer run pays for it.
function(oakum_stand_in target name soversion)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME lib${name}.so.${soversion}
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    INSTALL_RPATH "$ORIGIN")
  target_compile_options(${target} PRIVATE ${OAKUM_WARNINGS} -O1)
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete LINKER:--no-undefined)
  install(TARGETS ${target} LIBRARY DESTINATION oakum/simulator)
endfunction()

oakum_stand_in(oakum_simulator cuda 1
  call.cpp capture.cpp checkpoint.cpp config.cpp contexts.cpp control.cpp copies.cpp devices.cpp
  entry_points.cpp errors.cpp events.cpp graphs.cpp kernels.cpp ledger.cpp library_handles.cpp memory.cpp
  memory_pools.cpp pointers.cpp streams.cpp virtual_memory.cpp work.cpp)
target_link_libraries(oakum_simulator PRIVATE Threads::Threads)

# NVML does not start the driver, so it learns about the cards from the ledger alone.
oakum_stand_in(oakum_simulator_nvml nvidia-ml 1 libraries/nvml.cpp config.cpp ledger.cpp)
target_link_libraries(oakum_simulator_nvml PRIVATE ${CMAKE_DL_LIBS})

function(oakum_handle_library source name soversion)
  oakum_stand_in(oakum_simulator_${source} ${name} ${soversion} libraries/${source}.cpp)
  target_link_libraries(oakum_simulator_${source} PRIVATE oakum_simulator)
endfunction()

oakum_handle_library(cublas cublas 13)
oakum_handle_library(cublaslt cublasLt 13)
oakum_handle_library(cudnn cudnn 9)
oakum_handle_library(cusolver cusolver 12)
oakum_handle_library(cusparse cusparse 12)
