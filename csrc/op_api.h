// Our libcust_opapi.so, reached only through its own handle: every vendor's library has that name.
#pragma once

#include <string>

namespace mindspeed_ops::op_api {

// The bootstrap has loaded the library already; this takes a handle to it.
void Bind(const std::string& path);

// Looks in the library and then in what it depends on. Throws if the symbol is in neither.
void* Find(const char* symbol);

// The same two for the libraries of lib/.
void BindBundled(const std::string& path);
void* FindBundled(const char* symbol);

// CANN's description of this thread's last failure.
std::string RecentError();

// The import leaves here whatever it found that may explain a failure. It is set there, before any operator runs.
std::string& Advice();

}  // namespace mindspeed_ops::op_api

#define MINDSPEED_OP_API(function) reinterpret_cast<decltype(&function)>(::mindspeed_ops::op_api::Find(#function))
