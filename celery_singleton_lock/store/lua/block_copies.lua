-- A worker still answers for running jobs whose messages the broker has delivered again, or will.
-- Until it stops saying so, those copies wait, even if the jobs have lost their locks.
--   KEYS  each message's marker
--   args  tokens: of each one's delivery; lasts: for how long, or 0 to stop; memory
--include records runs

write_even_if_full()
for _, token in ipairs(args.tokens) do
  local key = next_key()
  local marker = read_marker(key)
  if not marker or marker.pending then
    leave_marker(key, {pending = true, minder = token, minded_until = now + args.lasts, ends = now + args.memory})
  end
end
return ''
