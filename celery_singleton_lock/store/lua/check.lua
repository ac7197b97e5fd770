-- Tests keys against the stored format, and changes nothing. Store.run runs this on the keys of a script that has
-- failed, so that its BadKey error can name the kind of key. admin.py runs it before it reads a sorted set itself.
--   KEYS   any
--   args   kinds: for each key, the first word of its name after the prefix, such as 'job' or 'line'
--   reply  bad: the kinds of the keys that are not in the stored format
--include format

-- A line's tickets are tested only up to this position, as a line can be very long. It matches MOST_STEPS in
-- _lines.lua, which is as far as one pass of a script reads.
local TICKETS_CHECKED = 500

-- Raises an error unless the key is absent or has the format of its kind. Markers are not tested, because a
-- damaged one counts as absent, and fails no script.
local function check_key(key, kind)
  if kind == 'job' or kind == 'lock' then
    read_checked_record(key)
  elseif kind == 'line' then
    for _, text in ipairs(redis.call('ZRANGE', key, 0, TICKETS_CHECKED)) do decode_checked(text, TICKET) end
  elseif kind == 'order' then
    for _, text in ipairs(redis.call('ZRANGE', key, 0, -1)) do decode_checked(text, ORDER_ENTRY) end
  elseif kind == 'revoked' or kind == 'variants' then
    redis.call('ZCARD', key) -- This fails unless the key is a sorted set.
  end
end

local bad = {}
for _, kind in ipairs(args.kinds) do
  if not pcall(check_key, next_key(), kind) then bad[#bad + 1] = kind end
end
return cjson.encode({bad = bad})
