-- Pauses or resumes a lock or a whole task, for the commands `singleton pause` and `singleton resume`. A pause is
-- a held permit with the limit 0, so it leaves room for nobody new, while those who hold the lock can finish. One
-- whose permit is only reserved cannot start. A pause without an end is one that admin.py makes very long.
--   KEYS   the record of the lock or of the task, and its line
--   args   lasts: for how many milliseconds to pause. Without it, the pause ends
--   reply  was_paused: whether there was a pause; kept: whether that was left as it is, because it lasts longer
--include records lines

local record = open_next_records(1)[1]
local state, was_paused = record.state, is_paused(record)
if args.lasts and was_paused and permit_of(record, PAUSE_TOKEN).ends > now + args.lasts then
  return cjson.encode({was_paused = true, kept = true})
end
write_even_if_full()
set_permit(record, PAUSE_TOKEN, false)
-- `longest`, the latest end of any permit, sets the key's expiry, and set_permit does not lower it while other
-- permits remain. So it is worked out again, or the key could stay for as long as the old pause would have.
if state.taken then
  state.longest = now
  for _, permit in pairs(all_permits(record)) do
    state.longest = math.max(state.longest, permit and permit.ends or 0)
  end
end
if args.lasts then
  local ends = now + args.lasts
  -- The stored format requires a fence, a worker, a pid and `doubt` (trusted until) of every held permit.
  set_permit(record, PAUSE_TOKEN, {limit = 0, since = now, ends = ends, doubt = ends, fence = '0',
    worker = 'a pause', pid = 0})
end
advance_lines_and_save()
return cjson.encode({was_paused = was_paused, kept = false})
