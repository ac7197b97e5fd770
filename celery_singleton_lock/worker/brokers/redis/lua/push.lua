-- Pushes ARGV[2] to the end of the list KEYS[6] that BRPOP pops next: a message to its queue, or an
-- empty one to the interrupt list. With ARGV[3], the list expires after that many seconds.
redis.call('RPUSH', KEYS[6], ARGV[2])
if ARGV[3] then redis.call('EXPIRE', KEYS[6], ARGV[3]) end
