cmake_minimum_required(VERSION 3.18...3.30)
project(self_test LANGUAGES CXX)

add_subdirectory(../../csrc core)
add_executable(self_test self_test.cpp)
target_link_libraries(self_test PRIVATE surefoot_core)
