// RUN: gemmc-opt %s --expand-math --verify-diagnostics

// expected-error @unknown {{the module needs the attribute gemmc.target}}
module attributes {gemmc.target = "avx2"} {
}
