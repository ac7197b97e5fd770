-- Makes copies of running messages wait, even if the running jobs lose their locks. A worker's main process runs this
-- when the broker is going to deliver such a message again: the connection was lost, or the worker has published a
-- copy because the message may not stay unacknowledged any longer. It renews the block until the job ends, and then
-- lifts it. So before that, the copies go on only if the worker dies or cannot reach Redis for a lease. deliver.lua
-- makes them wait. Lifting a block checks no token and wakes nobody: a copy asks again within COPY_POLL_INTERVAL.
--   KEYS  each message's marker
--   args  tokens: for each message, that of the delivery that is running; lasts: for how many milliseconds copies
--         are to wait, or 0 to let them go; marker_ttl
--include markers

write_even_if_full()
for _, token in ipairs(args.tokens) do
  -- `minder` is the one token that is not blocked, and `minded_until` is when the block ends. A marker which says
  -- that the message is over is left as it is.
  update_pending_marker(next_key(), {minder = token, minded_until = now + args.lasts}, now + args.marker_ttl)
end
return ''
