# A program that takes up a new model while it runs. docs/reference/libraries.md shows it at work.
cmake_minimum_required(VERSION 3.16)
project(watch C)

find_program(ULNA ulna REQUIRED)
set(MODEL "${CMAKE_CURRENT_SOURCE_DIR}/../digits/digits_int8.tflite" CACHE FILEPATH "The model to compile")
set(ULNA_TARGETS "" CACHE STRING "Instruction sets, such as neon,neon-dot,neon-i8mm")

# The model is compiled for the same system as the program, so a toolchain file serves for both.
set(triple "${CMAKE_C_COMPILER_TARGET}")
if(NOT triple)
    execute_process(COMMAND "${CMAKE_C_COMPILER}" -dumpmachine OUTPUT_VARIABLE triple OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

add_custom_command(
    OUTPUT libdigits.so ulna.h
    COMMAND "${ULNA}" compile "${MODEL}" -o digits --shared "--triple=${triple}" "--target=${ULNA_TARGETS}"
    DEPENDS "${MODEL}"
    VERBATIM)

add_executable(watch watch.c ulna.h)
target_include_directories(watch PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(watch PRIVATE ${CMAKE_DL_LIBS} m)
