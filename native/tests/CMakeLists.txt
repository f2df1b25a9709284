# Programs that use the core on the simulated driver. They are there to be run under the sanitizers.
foreach(name c_interface leaving threads)
  add_executable(test_${name} test_${name}.cpp)
  target_compile_options(test_${name} PRIVATE ${OAKUM_WARNINGS})
  target_link_libraries(test_${name} PRIVATE oakum Threads::Threads ${CMAKE_DL_LIBS})
  add_dependencies(test_${name} oakum_simulator oakum_simulator_cublas oakum_simulator_nvml oakum-probe oakum-front)
endforeach()

function(oakum_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 200 ENVIRONMENT
    "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:oakum_simulator>;OAKUM_SIMULATOR_GPUS=2;OAKUM_SIMULATOR_MEMORY=256MiB")
endfunction()

oakum_test(c_interface test_c_interface)
oakum_test(threads_paged test_threads gpu paged)
oakum_test(threads_round test_threads gpu round)
oakum_test(threads_host test_threads cpu paged)
oakum_test(leaving test_leaving count)
oakum_test(leaving_adopted test_leaving adopt)
