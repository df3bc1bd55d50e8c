; The log of kernels that ran, which `gemmc.profile` reads. A kernel calls these at its two ends.

; the room for entries, which is 0 while no profile is open; their count; the clock's id; the entries
%log = type { i64, i64, i64, ptr }

@gemmc_profile_log = global %log zeroinitializer

declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds() {
  %time = alloca [2 x i64]
  %id_field = getelementptr %log, ptr @gemmc_profile_log, i64 0, i32 2
  %id = load i32, ptr %id_field
  call i32 @clock_gettime(i32 %id, ptr %time)
  %parts = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %parts, 0
  %rest = extractvalue [2 x i64] %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; Returns the time, or 0 if no profile is open.
define i64 @gemmc_kernel_begins() {
  %room = load atomic i64, ptr @gemmc_profile_log acquire, align 8
  %is_closed = icmp eq i64 %room, 0
  br i1 %is_closed, label %closed, label %open
open:
  %now = call i64 @nanoseconds()
  ret i64 %now
closed:
  ret i64 0
}

define void @gemmc_kernel_ends(i64 %kernel, i64 %start, i64 %products, i64 %bytes, i64 %address) {
  %is_untimed = icmp eq i64 %start, 0
  br i1 %is_untimed, label %return, label %claim
claim:
  %stop = call i64 @nanoseconds()
  %count_field = getelementptr %log, ptr @gemmc_profile_log, i64 0, i32 1
  %place = atomicrmw add ptr %count_field, i64 1 monotonic
  %room = load atomic i64, ptr @gemmc_profile_log acquire, align 8
  %fits = icmp ult i64 %place, %room
  br i1 %fits, label %write, label %return
write:
  %entries_field = getelementptr %log, ptr @gemmc_profile_log, i64 0, i32 3
  %entries = load ptr, ptr %entries_field
  %entry = getelementptr [6 x i64], ptr %entries, i64 %place
  %with_kernel = insertvalue [6 x i64] poison, i64 %kernel, 0
  %with_start = insertvalue [6 x i64] %with_kernel, i64 %start, 1
  %with_stop = insertvalue [6 x i64] %with_start, i64 %stop, 2
  %with_products = insertvalue [6 x i64] %with_stop, i64 %products, 3
  %with_bytes = insertvalue [6 x i64] %with_products, i64 %bytes, 4
  %whole = insertvalue [6 x i64] %with_bytes, i64 %address, 5
  store [6 x i64] %whole, ptr %entry
  br label %return
return:
  ret void
}
