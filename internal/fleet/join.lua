-- Returns the ID of the last entry of the news, KEYS[1]. An empty stream gets one, so that its loss can be seen.

local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
if last then
  return last[1]
end
return redis.call('XADD', KEYS[1], '*', 'founded', 1)
