-- Puts ARGV[2] at the front of the list KEYS[6]. With ARGV[3], the list expires in that many seconds.
redis.call('RPUSH', KEYS[6], ARGV[2])
if ARGV[3] then redis.call('EXPIRE', KEYS[6], ARGV[3]) end
