cmake_minimum_required(VERSION 3.18...3.30)
project(self_test LANGUAGES CXX)

add_subdirectory(../../csrc core)
foreach(program self_test bits_test pruning_test)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE surefoot_core)
endforeach()
