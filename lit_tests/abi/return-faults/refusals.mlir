// RUN: gemmc-opt %s --return-faults --verify-diagnostics

func.func private @kernel(%holds: i1) {
  // expected-error @below {{is inside a kernel, from which no fault can be returned}}
  cf.assert %holds, "no"
  return
}
