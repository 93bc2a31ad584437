# Cross-compiles what .ci/test-windows runs under Wine. The main CMakeLists.txt cannot, because it
# has to run the Python that it builds for.
cmake_minimum_required(VERSION 3.19...3.30)
project(windows_build LANGUAGES CXX)

add_subdirectory(../../csrc core)

add_library(_native MODULE
  ../../csrc/module.cpp ../../csrc/bits/module.cpp ../../csrc/dense_bindings.cpp
  ${NANOBIND}/src/nb_combined.cpp)
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX .pyd)
target_include_directories(_native SYSTEM PRIVATE
  ${WINDOWS_PYTHON}/include ${NANOBIND}/include ${NANOBIND}/ext/robin_map/include)
target_compile_options(_native PRIVATE -Os -fno-strict-aliasing)
target_link_libraries(_native PRIVATE surefoot_core ${WINDOWS_PYTHON}/libs/python311.lib)

add_library(bcryptprimitives MODULE process_prng.cpp)
set_target_properties(bcryptprimitives PROPERTIES PREFIX "")
target_link_libraries(bcryptprimitives PRIVATE advapi32)
