// RUN: gemmc-opt %s --outline-threads --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @below {{must be one bufferized loop from 0 in steps of 1}}
  scf.forall (%i, %j) in (2, 2) {
  }
  return
}

// -----

// expected-error @below {{run c-signature first}}
func.func @f() {
  scf.forall (%i) in (2) {
  }
  return
}
