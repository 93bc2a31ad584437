cmake_minimum_required(VERSION 3.18...3.30)
project(surefoot LANGUAGES CXX)

add_subdirectory(csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native csrc/module.cpp csrc/dense_bindings.cpp csrc/bits/module.cpp
  csrc/pruning/scan_bindings.cpp csrc/pruning/tree_bindings.cpp)
target_link_libraries(_native PRIVATE surefoot_core)
install(TARGETS _native LIBRARY DESTINATION surefoot)
