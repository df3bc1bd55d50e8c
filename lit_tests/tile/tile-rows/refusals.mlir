// RUN: gemmc-opt %s --tile-rows --verify-diagnostics

// expected-error @unknown {{the module needs the attribute gemmc.target}}
module attributes {gemmc.target = "avx2"} {
}
