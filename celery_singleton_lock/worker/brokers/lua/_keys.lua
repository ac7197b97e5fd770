-- The start of each script here. registry.py describes the keys.
local unacked, unacked_index, holders, held = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local holder = ARGV[1]

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function stay_alive(lease)
  redis.call('ZADD', holders, string.format('%.0f', clock() + lease), holder)
end
