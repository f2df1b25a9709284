# The core is a shared library of its own, so that C programs and Python use one pool.
file(GLOB sources CONFIGURE_DEPENDS
  core/*.cpp driver/*.cpp neighbours/*.cpp pool/*.cpp handles/*.cpp sharing/*.cpp api/*.cpp gate/*.cpp)
list(FILTER sources EXCLUDE REGEX "/probe.cpp$")
add_library(oakum SHARED ${sources})
target_include_directories(oakum PUBLIC . include)
target_compile_options(oakum PRIVATE ${OAKUM_WARNINGS} -fno-semantic-interposition)
# It registers fork and exit handlers, so it must never be unloaded.
target_link_options(oakum PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
target_link_libraries(oakum PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(oakum-probe driver/probe.cpp)
target_link_libraries(oakum-probe PRIVATE oakum)
set_target_properties(oakum-probe PROPERTIES INSTALL_RPATH "$ORIGIN")

# The front takes the driver's name, and needs the driver by another. An empty library lends that name to the
# linker. At run time both of its needs are links beside it, which LD_LIBRARY_PATH must not override.
file(CONFIGURE OUTPUT empty.c CONTENT "")
add_library(oakum-next SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
set_target_properties(oakum-next PROPERTIES LIBRARY_OUTPUT_DIRECTORY link-only)
file(GLOB hooks CONFIGURE_DEPENDS front/*.cpp)
add_library(oakum-front SHARED ${hooks})
set_target_properties(oakum-front PROPERTIES
  NO_SONAME ON UNITY_BUILD ON BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
target_compile_options(oakum-front PRIVATE ${OAKUM_WARNINGS})
target_link_options(oakum-front PRIVATE LINKER:-soname,libcuda.so.1 LINKER:--no-as-needed
  LINKER:--disable-new-dtags LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
target_link_libraries(oakum-front PRIVATE oakum-next oakum ${CMAKE_DL_LIBS})

install(TARGETS oakum oakum-probe oakum-front LIBRARY DESTINATION oakum/lib RUNTIME DESTINATION oakum/lib)
install(FILES include/oakum.h DESTINATION oakum/include)

if(OAKUM_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS python/*.cpp)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
  target_compile_options(_native PRIVATE ${OAKUM_WARNINGS})
  target_link_libraries(_native PRIVATE oakum)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _native LIBRARY DESTINATION oakum)
endif()

if(OAKUM_TESTS)
  add_subdirectory(tests)
endif()
